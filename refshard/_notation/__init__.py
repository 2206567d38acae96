"""Reading and writing the notations of `docs/spec/notations.md`.

Text is read in three steps. `transport` undoes what pasting did to it. `anchors` finds where each
sharding begins, and calls that notation's reader, which gives a `Binder`, since the mesh
may stand later in the text. `find` binds each to its mesh, and gives a `ParsedSharding`.

`write` turns a `ParsedSharding` into the text of any notation.
"""
