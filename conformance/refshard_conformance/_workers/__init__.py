"""Starting workers and talking to them. What their replies mean is for `_judge` to say."""
