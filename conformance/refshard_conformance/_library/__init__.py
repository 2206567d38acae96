"""`hunt --library`: the framework's own functions, sharded against one device."""
