"""Models with a step of their own, written on each back end as Keras's guides write them."""

import keras
from keras import layers, ops

from .keras_models import BACKEND, FAST


class Minimiser(keras.Model):
    """Takes the steps that `objectives` lists, each an optimizer with its layer and its loss.

    A loss function returns the number to minimise, and a value for each tracker to update.
    """

    def call(self, x):
        return x

    def train_step(self, *args):
        return getattr(self, f"step_in_{BACKEND}")(*args)

    def step_in_tensorflow(self, data):
        import tensorflow as tf

        for optimizer, layer, objective in self.objectives():
            with tf.GradientTape() as tape:
                loss, tracked = objective(data)
            optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
            self.track(tracked)
        return self.logs(loss)

    def step_in_torch(self, data):
        import torch

        for optimizer, layer, objective in self.objectives():
            self.zero_grad()
            loss, tracked = objective(data)
            loss.backward()
            with torch.no_grad():
                weights = layer.trainable_weights
                optimizer.apply([weight.value.grad for weight in weights], weights)
                self.track(tracked)
        return self.logs(loss.detach())

    def step_in_jax(self, state, data):
        import jax

        groups = self.trainable_variables, self.non_trainable_variables
        groups += self.optimizer.variables, self.metrics_variables
        variables = [variable for group in groups for variable in group]
        values = dict(zip(map(id, variables), jax.tree.leaves(state), strict=True))

        def scope(changes=()):
            current = values | dict(changes)
            return keras.StatelessScope([(each, current[id(each)]) for each in variables])

        for optimizer, layer, objective in self.objectives():
            ids = list(map(id, layer.trainable_weights))

            def loss_of(weights, ids=ids, objective=objective):
                with scope(zip(ids, weights, strict=True)):
                    return objective(data)

            weights = [values[key] for key in ids]
            (loss, tracked), grads = jax.value_and_grad(loss_of, has_aux=True)(weights)
            slot_ids = list(map(id, optimizer.variables))
            slots = [values[key] for key in slot_ids]
            weights, slots = optimizer.stateless_apply(slots, grads, weights)
            values.update(zip(ids + slot_ids, weights + slots, strict=True))
            with scope() as updated:
                self.track(tracked)
                logs = self.logs(loss)
            values.update({id(each): updated.get_current_value(each) for each in variables})
        return logs, tuple([values[id(each)] for each in group] for group in groups)

    def track(self, tracked):
        for metric in self.metrics:
            if metric.name in tracked:
                metric.update_state(tracked[metric.name])


def constant(name, value):
    dense = layers.Dense(1, use_bias=False, name=name)
    dense.build((None, 1))
    dense.set_weights([value * ops.convert_to_numpy(ops.ones((1, 1)))])
    return dense


class Autoencoder(Minimiser):
    """Like Keras's VAE example: no compiled loss, and logs that rename the trackers."""

    def __init__(self, **options):
        super().__init__()
        self.coder = constant("coder", 2.0)
        self.total = keras.metrics.Mean(name="total_loss")
        self.penalty = keras.metrics.Mean(name="kl_loss")
        self.build((None, 1))
        self.compile(keras.optimizers.SGD(0.0), **(FAST | options))

    @property
    def metrics(self):
        return [self.total, self.penalty]

    def objectives(self):
        def objective(x):
            loss = ops.mean(ops.square(self.coder(x) - x)) + ops.mean(x)
            return loss, {"total_loss": loss, "kl_loss": ops.mean(x)}

        return [(self.optimizer, self.coder, objective)]

    def logs(self, loss):
        return {"loss": self.total.result(), "kl_loss": self.penalty.result(), "twice": 2 * loss}


class Gan(Minimiser):
    """Two optimizers of its own. The generator's loss is NaN for a negative input."""

    def __init__(self, **options):
        super().__init__()
        self.generator, self.critic = constant("generator", 1.0), constant("critic", 2.0)
        self.root = layers.Lambda(ops.sqrt, name="root")
        self.root.build((None, 1))
        self.d_tracker = keras.metrics.Mean(name="critic_loss")
        self.g_tracker = keras.metrics.Mean(name="generator_loss")
        self.build((None, 1))
        self.compile(**(FAST | options))
        self.d_optimizer = keras.optimizers.SGD(0.25, momentum=0.5)
        self.g_optimizer = keras.optimizers.SGD(0.0)
        if BACKEND == "jax":  # where Keras threads the variables of `self.optimizer` alone
            self.d_optimizer.build(self.critic.trainable_weights)
            self.g_optimizer.build(self.generator.trainable_weights)
            self.optimizer.build(self.trainable_weights)
            self.optimizer._variables.extend(self.d_optimizer.variables)
            self.optimizer._variables.extend(self.g_optimizer.variables)

    @property
    def metrics(self):
        return [self.d_tracker, self.g_tracker]

    def objectives(self):
        def of_critic(x):
            loss = ops.mean(self.critic(x))
            return loss, {"critic_loss": loss}

        def of_generator(x):
            loss = ops.mean(self.root(self.generator(x)))
            return loss, {"generator_loss": loss}

        return [
            (self.d_optimizer, self.critic, of_critic),
            (self.g_optimizer, self.generator, of_generator),
        ]

    def logs(self, loss):
        return {"d_loss": self.d_tracker.result(), "g_loss": self.g_tracker.result()}
