# train.yaml with a slip: no tensor is named "embedding".
- [q_proj|k_proj|v_proj|gate_proj|up_proj, "P('tp', 'fsdp')"]
- [o_proj|down_proj, "P('fsdp', 'tp')"]
- [embedding, "P('tp', 'fsdp')"]
- [lm_head, "P('tp', 'fsdp')"]
- [norm, "P()"]
