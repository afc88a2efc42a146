# Receives Events and endings from afterpod. input.conf is the same in the classic format.
# Also run:
#   afterpod run --emit-to 127.0.0.1:24224
# docs/fluent.md describes the guarantees.

service:
  flush: 1
  storage.path: /var/log/afterpod-fluent-bit

pipeline:
  inputs:
    # Add only this section to an existing configuration. Tags are afterpod.<kind>.<namespace>.
    - name: forward
      listen: 127.0.0.1
      port: 24224
      # afterpod never resends after an ack, and a memory buffer is lost on exit.
      storage.type: filesystem

  outputs:
    # Replace with your own output.
    - name: stdout
      match: afterpod.*
      format: json_lines
