"""Starting workers and talking to them."""
