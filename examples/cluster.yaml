# For `serve deploy` or `serve run` on a Ray cluster that is already up. See docs/cluster.md.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # before you open it to other machines, add --api-key-file below
  port: 8080
applications:
  - name: pyllama
    import_path: pyllama.cli.cluster:application
    args:
      flags: >-
        --model /models/model.gguf
        --per-machine numa
        --parallel 4
