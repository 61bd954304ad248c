import asyncio


async def serve(reader, writer):
    writer.write((await reader.readline()).upper())
    writer.close()


async def main():
    import tempfile

    print(await asyncio.gather(*(asyncio.to_thread(pow, 2, n) for n in range(3))))
    child = await asyncio.create_subprocess_shell("tr a-z A-Z", stdin=-1, stdout=-1)
    print(await child.communicate(b"piped"), child.returncode)
    with tempfile.TemporaryDirectory() as folder:
        async with await asyncio.start_unix_server(serve, f"{folder}/s"):
            reader, writer = await asyncio.open_unix_connection(f"{folder}/s")
            writer.write(b"socket\n")
            print(await reader.read())
            writer.close()


asyncio.run(main())
