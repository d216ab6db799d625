# A CPU head, and 8 x H100 nodes for each role, on AWS. Fill in each CHANGE_ME; see docs/how-to/launch.md.
# This file is checked against Ray's schema, but has never been launched.
cluster_name: baton
max_workers: 4
auth_mode: token

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true # so run `ray up` inside the VPC, or through a VPN
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: CHANGE_ME.dkr.ecr.us-east-1.amazonaws.com/baton:0.1.0 # built from the Dockerfile
  container_name: baton
  run_options: [--ulimit nofile=65536, --volume baton-cache:/root/.cache]
  worker_run_options: [--gpus all, --shm-size 64g, --ulimit memlock=-1]

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      <<: &every_node
        ImageId: ami-CHANGE_ME # with Docker, NVIDIA's driver and its container toolkit, and the AWS CLI
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3}}
        NetworkInterfaces:
          - DeviceIndex: 0
            AssociatePublicIpAddress: false
            SubnetId: subnet-CHANGE_ME
            Groups: [sg-CHANGE_ME] # without one, Ray makes a group that opens SSH to the world
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Name: CHANGE_ME} # may pull the image, and start and end the other nodes
  context:
    min_workers: 1
    max_workers: 2
    resources: {GPU: 8, "accelerator_type:H100": 1, context: 8}
    node_config: &gpu_node
      <<: *every_node
      InstanceType: p5.48xlarge
      IamInstanceProfile: {Name: CHANGE_ME} # may pull the image
  generation:
    min_workers: 1
    max_workers: 2
    resources: {GPU: 8, "accelerator_type:H100": 1, generation: 8}
    node_config: *gpu_node

file_mounts:
  /etc/baton: ~/.config/baton # holds api_key
initialization_commands:
  - >-
    aws ecr get-login-password --region us-east-1
    | docker login --username AWS --password-stdin CHANGE_ME.dkr.ecr.us-east-1.amazonaws.com
setup_commands: [] # the image has Ray and Baton
head_setup_commands:
  - pip install boto3

head_start_ray_commands:
  - ray stop
  # Jobs inherit the key. If its file is missing, it is blank, and Baton refuses to start.
  - >-
    BATON_API_KEY="$(cat /etc/baton/api_key)"
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379"
