def low_ids(completion_ids, **kwargs):
    return [sum(token < 128 for token in ids) / len(ids) for ids in completion_ids]
