# serve run deploy/ray/serve.yaml
http_options:
  host: 127.0.0.1
  port: 8000
  keep_alive_timeout_s: 620

applications:
  - name: counterpoint
    import_path: counterpoint.cluster:build
    args: # the flags of `counterpoint serve`, with underscores
      expert: openai-community/gpt2-large
      amateur: openai-community/gpt2
      kv_cache_tokens: 8192 # explicit, because replicas on one host would each claim the free memory
    deployments:
      - name: Counterpoint
        num_replicas: 2
        ray_actor_options:
          num_cpus: 1 # also sets the replica's thread count
          num_gpus: 0
