def score(sample):
    return sum(sample.get("ids") or sample["codes"][0]) % 7
