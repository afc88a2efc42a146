# Takes Events and endings from afterpod. input.conf is the same in the classic format.
# Beside it, run:
#   afterpod run --emit-to 127.0.0.1:24224
# docs/roles.md says what this guarantees.

service:
  flush: 1
  storage.path: /var/log/afterpod-fluent-bit

pipeline:
  inputs:
    # The one stanza to add to a configuration that you have. Tags are afterpod.<kind>.<namespace>.
    - name: forward
      listen: 127.0.0.1
      port: 24224
      # afterpod moves on at the ack, and a memory buffer dies with the process.
      storage.type: filesystem

  outputs:
    # Stands for your own output.
    - name: stdout
      match: afterpod.*
      format: json_lines
