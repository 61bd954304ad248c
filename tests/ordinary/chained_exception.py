import json


def load(text):
    try:
        return json.loads(text)
    except ValueError as error:
        raise RuntimeError("bad input: é") from error


print("before")
load("{")
