# Many short texts and one long list of labels, such as Banking77. It goes after a size's file.
options_apart = True
batch_size = 64
learning_rate = 2e-4
dropout = 0.1
epochs = 6
eval_interval = 0
