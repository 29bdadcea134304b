"""The peers of the row `search`, each in one process in the CPU image. Requests and answers are JSON."""

import json
import sys

from search_task import EPOCHS, cora, train


def blind(settings):
    """Returns the best validation accuracy of all, and its test accuracy."""
    graph = cora()
    return max((scores for each in settings for scores in train(graph, **each)), key=lambda scores: scores[0])


def with_optuna(seed, target, trials, space):
    """Returns the epochs until a complete trial has reached the target, and the best one's accuracies."""
    import optuna

    graph, epochs = cora(), 0

    def objective(trial):
        nonlocal epochs
        setting = {
            name: trial.suggest_categorical(name, form["values"])
            if "values" in form
            else trial.suggest_float(name, form["min"], form["max"], log=form.get("log", False))
            for name, form in space.items()
        }
        best = (0, 0)
        for step, scores in enumerate(train(graph, **setting)):
            epochs, best = epochs + 1, max(best, scores, key=lambda each: each[0])
            trial.report(best[0], step)
            if trial.should_prune():
                raise optuna.TrialPruned
        trial.set_user_attr("test", best[1])
        if best[0] >= target:
            trial.study.stop()
        return best[0]

    pruner = optuna.pruners.MedianPruner(n_warmup_steps=EPOCHS // 10)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed), pruner=pruner)
    study.optimize(objective, n_trials=trials)
    return epochs, study.best_value, study.best_trial.user_attrs["test"]


if __name__ == "__main__":
    sys.path.append("/host-packages")  # The image has no Optuna.
    print(json.dumps({"blind": blind, "optuna": with_optuna}[sys.argv[1]](**json.loads(sys.argv[2]))))
