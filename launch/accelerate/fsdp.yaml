# The same as --fsdp. trainloop shards layer by layer itself, and reads no further FSDP options.
compute_environment: LOCAL_MACHINE
num_machines: 1
main_process_ip: 127.0.0.1
distributed_type: FSDP
num_processes: 2
fsdp_config:
  fsdp_version: 2
