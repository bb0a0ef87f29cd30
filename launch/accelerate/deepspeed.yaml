# For a file of your own, replace zero_stage with deepspeed_config_file.
compute_environment: LOCAL_MACHINE
num_machines: 1
main_process_ip: 127.0.0.1
distributed_type: DEEPSPEED
num_processes: 2
deepspeed_config:
  zero_stage: 3
