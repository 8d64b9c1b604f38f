"""The small runs that the checkpoint tests interrupt."""

import pickle

import keras

from helpers.support import RULES, arrays, mlp, ours

CASES = {rule: (rule, {"use_ema": True, **options}) for rule, options in RULES.items()} | {
    "AdamA": ("Adam", {"buffer": False}),
    "SGD-no-buffer": ("SGD", {"momentum": 0.9, "buffer": False}),
}


def fresh(case, k=3):
    rule, options = CASES[case]
    optimizer = ours(rule, k, learning_rate=0.05, **{"weight_decay": 0.1, **options})
    model = mlp(optimizer)
    optimizer.exclude_from_weight_decay([model.layers[0].bias])
    return model


def gradients(model, seed):
    shapes = [tuple(variable.shape) for variable in model.trainable_variables]
    return [keras.ops.convert_to_tensor(array) for array in arrays(seed, shapes)]


def advance(model, seeds):
    for seed in seeds:
        model.optimizer.apply(gradients(model, seed), model.trainable_variables)
    return model


def state_of(model):
    return model.get_weights() + model.optimizer.get_weights()


def opened(folder, case, route):
    if route == "keras":
        return keras.saving.load_model(folder / f"{case}.keras")
    if route == "pickle":
        return pickle.loads((folder / f"{case}.pickle").read_bytes())
    model = fresh(case)  # its optimizer is not built yet
    if route == "tf":
        import tensorflow as tf

        tf.train.Checkpoint(model).read(str(folder / case)).expect_partial()
    else:
        model.load_weights(folder / (f"{case}.weights.h5" if route == "h5" else f"{case}.keras"))
    return model


def continued(folder, case, route):
    """The state of a saved run after its last four micro-batches."""
    return state_of(advance(opened(folder, case, route), range(8, 12)))
