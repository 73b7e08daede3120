"""Fits the weights of `recycle`'s sources, and the calibration's priors, to what happened in replays."""

from collections.abc import Sequence
from unittest.mock import patch

import numpy as np
from recording import Recording
from simulate import Machine, replay

from localspec.config.methods import MODEL_FREE
from localspec.drafters.recycle import SOURCES, Recycle
from localspec.planner import calibration

CPU = "zen2"
STEPS, RATE = 250, 0.04  # of Adam
SOURCE_PULL = 2.0  # towards the present weights, in log-likelihood for each squared unit
PRIOR_PULL = 3.0


def fit_sources(recordings: Sequence[Recording]) -> dict[str, tuple[float, ...]]:
    """Maximises the likelihood of each true token under `recycle.combine`."""
    cases, guess = [], Recycle.guess
    for recording in recordings:
        heard = []

        def listen(self, tokens, pending, sampler, heard=heard):
            text = tokens + pending
            heard.append((text, self.evidence(tuple(text[-4:]))))
            return guess(self, tokens, pending, sampler)

        with patch.object(Recycle, "guess", listen):
            for reply, _ in zip(recording.replies, replay(recording, Machine(CPU, 1.0)), strict=True):
                cases += [
                    (seen, reply.tokens[len(text)]) for text, seen in heard if _on_course(text, reply.tokens)
                ]
                heard.clear()
    visits = np.array([[each[0] if each else 0 for each in seen] for seen, _ in cases], float)
    chances, owners, truths = [], [], []
    for index, (seen, truth) in enumerate(cases):
        tables = [dict(each[1]) if each else {} for each in seen]
        for token in set().union(*tables):
            chances.append([table.get(token, 0.0) for table in tables])
            owners.append(index)
            truths.append(token == truth)
    chances, owners, truths = np.array(chances), np.array(owners), np.array(truths, float)
    missed = 1 - np.bincount(owners, truths, len(cases))
    present, logs, named = (visits > 0) * 1.0, np.log(np.maximum(visits, 1))[owners], (chances > 0) * 1.0

    def gradient(values):
        vote, growth, backing, doubt = values
        votes = chances * np.exp(vote + growth * logs)
        scores, none = votes.sum(1) * np.exp(named @ backing), 1 + present @ np.exp(doubt)
        total = none + np.bincount(owners, scores, len(cases))
        errors = scores / total[owners] - truths
        shares = votes / votes.sum(1, keepdims=True)
        doubts = (1 / total - missed / none) @ present * np.exp(doubt)
        return np.array([errors @ shares, errors @ (shares * logs), errors @ named, doubts])

    start = np.array(list(SOURCES.values()), float).T
    start[[0, 2, 3]] = np.log(start[[0, 2, 3]])
    values, mean, square = start.copy(), 0.0, 0.0
    for step in range(1, STEPS + 1):
        slope = gradient(values) + SOURCE_PULL * (values - start)
        mean, square = 0.9 * mean + 0.1 * slope, 0.99 * square + 0.01 * slope**2
        values -= RATE * mean / (np.sqrt(square / (1 - 0.99**step)) + 1e-9)
    values[[0, 2, 3]] = np.exp(values[[0, 2, 3]])
    return {name: tuple(row) for name, row in zip(SOURCES, values.T.round(2).tolist(), strict=True)}


def _on_course(text: list[int], tokens: list[int]) -> bool:
    return len(text) < len(tokens) and tokens[: len(text)] == text


def fit_priors(recordings: Sequence[Recording]) -> dict[tuple[str, str], tuple[float, ...]]:
    """One logistic regression over several teams' candidates: all drafters, the free ones, each alone."""
    cases, learn = [], calibration.Calibration.learn

    def listen(self, candidates, truth):
        cases.extend((candidate.features, candidate.token == truth) for candidate in candidates)
        learn(self, candidates, truth)

    with patch.object(calibration.Calibration, "learn", listen):
        for recording in recordings:
            teams = [(MODEL_FREE, None), *(((method,), None) for method in MODEL_FREE)]
            for free, draft in teams + [(MODEL_FREE, "vetted"), ((), "vetted")] * bool(recording.drafter):
                list(replay(recording, Machine(CPU, 1.0), free, draft))
    groups = sorted({key[:2] for features, _ in cases for key in features})
    keys = [(*group, term) for group in groups for term in range(len(calibration.PRIOR_VARIANCE))]
    inputs = np.array([[features.get(key, 0.0) for key in keys] for features, _ in cases])
    truths = np.array([truth for _, truth in cases], float)
    weights = start = np.array([calibration.ROLE_PRIORS[role][term] for _, role, term in keys])
    pull = PRIOR_PULL / np.array([calibration.PRIOR_VARIANCE[key[2]] for key in keys])
    for _ in range(12):  # Newton's method, in half steps
        chances = 1 / (1 + np.exp(-inputs @ weights))
        curvature = inputs.T @ (inputs * (chances * (1 - chances))[:, None]) + np.diag(pull)
        weights = (
            weights - np.linalg.solve(curvature, inputs.T @ (chances - truths) + pull * (weights - start)) / 2
        )
    rows = weights.reshape(len(groups), -1).round(2).tolist()
    return {group: tuple(row) for group, row in zip(groups, rows, strict=True)}
