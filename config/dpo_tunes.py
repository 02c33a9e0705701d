# One round of make_music.py: tune the model of pretrain_tunes.py on the best and the worst of its own samples.
loss_type = "sigmoid"
