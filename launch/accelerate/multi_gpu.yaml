# MULTI_GPU also starts several processes on a machine without a GPU.
compute_environment: LOCAL_MACHINE
num_machines: 1
main_process_ip: 127.0.0.1
distributed_type: MULTI_GPU
num_processes: 2
