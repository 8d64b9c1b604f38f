"""Models with a step of their own, in the style of Keras's examples."""

import keras
from gradients import input_gradient, portable, second_optimizer, update, value_and_gradients
from keras import layers, ops

from helpers.splitting import Probe, contrastive
from helpers.support import BACKEND, regression

X, Y = regression(22)


def network(outputs=2, inputs=5, middle=()):
    first = [keras.Input((inputs,)), Probe(name="_probe"), layers.Dense(6, "tanh")]
    return keras.Sequential([*first, *middle, layers.Dense(outputs)])


class Script(keras.Model):
    """Has its own steps, and never calls itself."""

    def __init__(self):
        super().__init__()
        self.net, self.seeds = network(), keras.random.SeedGenerator(1)
        self.tracker = keras.metrics.Mean(name="objective")
        self.setup()
        self.built = True

    def setup(self):
        pass

    def call(self, x):
        return self.net(x)

    def objective(self, x, y):
        return ops.mean(ops.square(self.net(x, training=True) - y))

    def learn(self, x, y):
        loss, found = value_and_gradients(lambda: self.objective(x, y), self.trainable_variables)
        update(self.optimizer, found, self.trainable_variables)
        return loss

    def logs(self, loss):
        self.tracker.update_state(loss)
        return {"objective": self.tracker.result(), "perplexity": ops.exp(loss / 10)}

    @portable
    def train_step(self, data):
        return self.logs(self.learn(*data[:2]))

    @portable
    def test_step(self, data):
        return self.logs(self.objective(*data[:2]))


class VAE(Script):
    def setup(self):
        self.decoder = network(5, 1)

    def objective(self, x, y):
        mean, log_variance = ops.split(self.net(x), 2, 1)
        noise = keras.random.normal(ops.shape(mean), seed=self.seeds)
        rebuilt = self.decoder(mean + ops.exp(log_variance / 2) * noise)
        divergence = ops.exp(log_variance) + mean**2 - 1 - log_variance
        return ops.mean(ops.sum((rebuilt - x) ** 2, 1)) + ops.mean(divergence) / 2


class Diffusion(Script):
    def objective(self, x, y):
        times = keras.random.uniform((ops.shape(x)[0], 1), seed=self.seeds)
        noise = keras.random.normal(ops.shape(x), seed=self.seeds)
        return super().objective(x * (1 - times) + noise * times, noise[:, :2])


class SimCLR(Script):
    def setup(self):
        self.head = network(3, 2)

    def objective(self, x, y):
        views = ops.concatenate([x + 0.3, x * 0.7])
        return ops.mean(contrastive(*ops.split(self.head(self.net(views)), 2)))


class Siamese(Script):
    def objective(self, x, y):
        anchor, near, far = (self.net(view) for view in (x, x + 0.5, ops.flip(x, 0)))
        distances = (ops.sum(ops.square(anchor - other), 1) for other in (near, far))
        return ops.sum(ops.softplus(ops.subtract(*distances))) / 5


class Mixup(Script):
    def objective(self, x, y):
        return super().objective(*(0.7 * a + 0.3 * ops.roll(a, 1, 0) for a in (x, y)))


class SAM(Script):
    def learn(self, x, y):
        weights = self.trainable_variables
        loss, found = value_and_gradients(lambda: self.objective(x, y), weights)
        length = ops.sqrt(sum(ops.sum(ops.square(g)) for g in found))
        for weight, g in zip(weights, found, strict=True):
            weight.assign_add(0.5 * g / length)
        _, sharp = value_and_gradients(lambda: self.objective(x, y), weights)
        for weight, g in zip(weights, found, strict=True):
            weight.assign_sub(0.5 * g / length)
        update(self.optimizer, sharp, weights)
        return loss


class MeanTeacher(Script):
    def setup(self):
        self.teacher = network()
        self.teacher.trainable = False

    def objective(self, x, y):
        return super().objective(x, y + self.teacher(x))

    def learn(self, x, y):
        loss = super().learn(x, y)
        for old, new in zip(self.teacher.weights, self.net.weights, strict=True):
            old.assign(0.5 * old + 0.5 * ops.stop_gradient(new.value))
        return loss


class Adversarial(Script):
    def objective(self, x, y):
        slopes = input_gradient(lambda x: super(Adversarial, self).objective(x, y), x)
        return super().objective(x + ops.stop_gradient(5 * slopes), y)


class GAN(Script):
    """With a gradient penalty, and the fakes of one call used before and after an update."""

    def setup(self):
        self.critic = network(1, 2)
        weights = self.critic.trainable_variables
        self.second = second_optimizer(self, keras.optimizers.SGD(0.05), weights)

    def compile(self, optimizer, *rest, **options):
        optimizer = keras.optimizers.get(optimizer)
        optimizer.build(self.net.trainable_variables)
        super().compile(optimizer, *rest, **options)

    def objective(self, x, y):
        return -ops.mean(self.critic(self.net(x)))

    def learn(self, x, y):
        def of_critic():
            lengths = ops.norm(input_gradient(self.critic, (fake + y) / 2), axis=1)
            return ops.mean(self.critic(fake) - self.critic(y)) + ops.mean((lengths - 1) ** 2)

        fake, weights = ops.stop_gradient(self.net(x)), self.critic.trainable_variables
        update(self.second, value_and_gradients(of_critic, weights)[1], weights)
        weights = self.net.trainable_variables
        loss, found = value_and_gradients(lambda: self.objective(x, y), weights)
        update(self.optimizer, found, weights)
        return loss


class Tied(Script):
    """Its decoder reads the kernel of a sibling that it does not hold."""

    def setup(self):
        kernel = self.net.layers[-1].kernel
        decode = layers.Lambda(lambda z: ops.matmul(z, ops.transpose(kernel)), output_shape=(6,))
        self.decoder = keras.Sequential([keras.Input((2,)), decode, layers.Dense(5)])

    def objective(self, x, y):
        return ops.mean(ops.square(self.decoder(self.net(x)) - x))


class Reader(keras.Model):
    def __init__(self):
        super().__init__()
        self.net = network()
        self.built = True

    def call(self, x, bank=None):
        bank = self.context if bank is None else bank
        return ops.matmul(ops.softmax(ops.matmul(self.net(x), ops.transpose(bank))), bank)


class Bank(Script):
    """An argument that is no batch of rows, and has a gradient."""

    def setup(self):
        self.reader, self.keys = Reader(), self.add_weight((3, 5), "glorot_normal")

    def objective(self, x, y):
        return ops.mean(ops.square(self.reader(x, self.net(self.keys * 2)) - y))


class Context(Bank):
    """The same, handed over in an attribute."""

    def objective(self, x, y):
        self.reader.context = self.net(self.keys * 2)
        return ops.mean(ops.square(self.reader(x) - y))


class Logging(keras.Sequential):
    def __init__(self):
        super().__init__([keras.Input((5,)), network()])

    def train_step(self, *arguments):
        result = super().train_step(*arguments)
        logs = result[0] if BACKEND == "jax" else result
        logs["perplexity"] = ops.exp(logs["loss"])
        return result
