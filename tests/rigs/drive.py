"""`drive.py CLIENT` calls that client with the JSON arguments on stdin, and prints what it returns or raises."""

import asyncio
import importlib.metadata
import json
import runpy
import sys


def fusion(url, is_async=False, **fields):
    from sandbox_fusion import RunCodeRequest, run_code, run_code_async

    request = RunCodeRequest(**{"language": "python", **fields})
    reply = (run_code_async if is_async else run_code)(request, endpoint=url, max_attempts=1)
    return json.loads((asyncio.run(reply) if is_async else reply).json())


def verl(url, code, cases, **options):
    # Importing the package would need PyTorch.
    path = importlib.metadata.distribution("verl").locate_file("verl/utils/reward_score/sandbox_fusion/utils.py")
    results, _ = runpy.run_path(str(path))["check_correctness"](f"{url}/run_code", cases, code, **options)
    return results


def graphon(url, token, code, inputs, language="python3"):
    from graphon.dsl.code_runtime import DslCodeSettings, SandboxCodeExecutor

    executor = SandboxCodeExecutor(DslCodeSettings(execution_endpoint=url, execution_api_key=token))
    return executor.execute(language=language, code=code, inputs=inputs)


def pyston(url, token, files=None, language="python", **options):
    from pyston import File, PystonClient

    async def call():
        # Without base_url it would call a public host.
        client = PystonClient(api_key=token, base_url=f"{url}/api/v2/")
        try:
            if files is None:
                return [repr(runtime) for runtime in await client.get_runtimes(language)]
            output = await client.execute(language, [File(text, name) for name, text in files.items()], **options)
            return [str(output), output.run_stage.code, output.run_stage.signal]
        finally:
            await client.close_session()

    return asyncio.run(call())


if __name__ == "__main__":
    try:
        outcome = {"returned": globals()[sys.argv[1]](**json.load(sys.stdin))}
    except ImportError:
        raise
    except Exception as error:
        outcome = {"raised": f"{type(error).__name__}: {error}"}
    print(json.dumps(outcome))
