from refshard_cli.main import main

main()
