"""The PyTorch DTensor adapter. `backend` is the class; `program` has the table of steps."""
