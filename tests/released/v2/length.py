def score(sample):
    return sample["text"].endswith("xa")
