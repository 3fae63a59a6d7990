"""What the adapters for slime and for miles share. miles began as a fork of slime, and has the same three processes.

1. In the driver, `command` runs the job's own script. Once that has parsed its arguments, `engines` adds what
   `launch_args` asks of SGLang, and `job` notes what the trainer must know. The framework takes them to every process.
2. The framework starts, replaces, sleeps and wakes its engines as it always does.
3. In each trainer rank, `--custom-megatron-init-path` puts `updater` in the place of the framework's own, or gives
   miles's a `WeightTransferProtocol`. Either hands the weights to `refitter`.

The private names that both frameworks have are in `framework`, and the others in the module named for each.
"""
