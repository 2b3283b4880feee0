"""`mindspeed_mm.fsdp`: the loss builders and the context parallelism of MindSpeed-MM's FSDP2 back end."""
