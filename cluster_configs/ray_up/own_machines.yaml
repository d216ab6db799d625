# A head, and 8 x H100 machines for each role, that you reach by SSH. Put in your addresses, and fill in each CHANGE_ME;
# see docs/how-to/launch.md. This file is checked against Ray's schema, but has never been launched.
cluster_name: baton
auth_mode: token

provider:
  type: local
  head_ip: 10.0.0.10
  worker_ips: [10.0.0.11, 10.0.0.12] # name those for context again in the last command
auth:
  ssh_user: CHANGE_ME
  ssh_private_key: ~/.ssh/CHANGE_ME # Ray copies it to the head, so use a key that opens only these machines

docker:
  image: CHANGE_ME/baton:0.1.0 # built from the Dockerfile
  container_name: baton
  run_options: [--ulimit nofile=65536, --volume baton-cache:/root/.cache]
  worker_run_options:
    - --gpus all
    - --shm-size 64g
    - --ulimit memlock=-1
    - --device /dev/infiniband # leave it out on machines with no RDMA

file_mounts:
  /etc/baton: ~/.config/baton # holds api_key

head_start_ray_commands:
  - ray stop
  # Jobs inherit the key. If its file is missing, it is blank, and Baton refuses to start.
  - >-
    BATON_API_KEY="$(cat /etc/baton/api_key)"
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  # Ray's local provider has one node type, so each machine finds its role by its address.
  - >-
    context_ips="10.0.0.11";
    role=generation;
    for ip in $(hostname -I); do case " $context_ips " in *" $ip "*) role=context;; esac; done;
    ray start --address="$RAY_HEAD_IP:6379" --resources="{\"$role\": $(nvidia-smi --list-gpus | wc -l)}"
