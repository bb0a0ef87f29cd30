# Precision is left to --mx.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
