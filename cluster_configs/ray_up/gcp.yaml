# A CPU head, and 8 x H100 nodes for each role, on Google Cloud. Fill in each CHANGE_ME; see docs/how-to/launch.md.
# This file is checked against Ray's schema, but has never been launched.
cluster_name: baton
max_workers: 4
auth_mode: token

provider:
  type: gcp
  project_id: CHANGE_ME
  region: us-central1
  availability_zone: us-central1-a
  use_internal_ips: true # so run `ray up` inside the VPC, or through a VPN
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: us-central1-docker.pkg.dev/CHANGE_ME/baton:0.1.0 # built from the Dockerfile
  container_name: baton
  run_options: [--ulimit nofile=65536, --volume baton-cache:/root/.cache]
  worker_run_options: [--gpus all, --shm-size 64g, --ulimit memlock=-1]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 8}
    node_config:
      <<: &every_node
        disks:
          - boot: true
            autoDelete: true
            initializeParams:
              # With Docker, NVIDIA's driver and its container toolkit, and gcloud
              sourceImage: projects/CHANGE_ME/global/images/family/CHANGE_ME
              diskType: zones/us-central1-a/diskTypes/pd-balanced
              diskSizeGb: 500
        networkInterfaces: # with no accessConfigs, so no public address, which Ray would otherwise add
          - subnetwork: regions/us-central1/subnetworks/CHANGE_ME
            nicType: GVNIC
      machineType: n2-standard-8
  context:
    min_workers: 1
    max_workers: 2
    resources: {CPU: 208, GPU: 8, "accelerator_type:H100": 1, context: 8}
    node_config: &gpu_node
      <<: *every_node
      machineType: a3-highgpu-8g
      scheduling: {onHostMaintenance: TERMINATE}
      serviceAccounts: # may pull the image
        - email: CHANGE_ME.iam.gserviceaccount.com
          scopes: [https://www.googleapis.com/auth/cloud-platform]
  generation:
    min_workers: 1
    max_workers: 2
    resources: {CPU: 208, GPU: 8, "accelerator_type:H100": 1, generation: 8}
    node_config: *gpu_node

file_mounts:
  /etc/baton: ~/.config/baton # holds api_key
initialization_commands:
  - gcloud auth configure-docker --quiet us-central1-docker.pkg.dev
setup_commands: [] # the image has Ray and Baton
head_setup_commands:
  - pip install google-api-python-client cryptography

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
