def checksum(completion_ids, **_):
    return [sum(ids) % 97 / 97 for ids in completion_ids]
