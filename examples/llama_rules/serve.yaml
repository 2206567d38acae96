# Tensor parallelism alone.
- [o_proj|down_proj, "P(None, 'tp')"]
- [norm, "P()"]
- [.*, "P('tp')"]
