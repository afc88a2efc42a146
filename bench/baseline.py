"""The baseline: a plain msgpack-and-json Forward receiver, with no sync and no dedup."""

import asyncio
import json
import sys
from pathlib import Path

import msgpack


async def main(port, out):
    files = {}

    async def serve(reader, writer):
        messages = msgpack.Unpacker(unicode_errors="replace")
        while data := await reader.read(1 << 18):
            messages.feed(data)
            for tag, entries, options in messages:
                for _, record in entries:
                    name = record["kubernetes"]["namespace_name"] if "kubernetes" in record else tag
                    if name not in files:
                        files[name] = (out / name).open("a")
                    files[name].write(json.dumps(record) + "\n")
                files[name].flush()
                writer.write(msgpack.packb({"ack": options["chunk"]}))

    server = await asyncio.start_server(serve, "127.0.0.1", port)
    print("baseline: ready", file=sys.stderr, flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]), Path(sys.argv[2])))
