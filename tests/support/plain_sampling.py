"""The sampling stages as their rules read, on a dict of token to logit."""

import math
import statistics


def softmax(logits):
    peak = max(logits.values())
    total = sum(math.exp(logit - peak) for logit in logits.values())
    return {token: math.exp(logit - peak) / total for token, logit in logits.items()}


def falling(logits):
    return sorted(logits, key=lambda token: (-logits[token], token))


def entropy(logits):
    return -sum(p * math.log(p) for p in softmax(logits).values() if p)


def only(logits, tokens):
    return {token: logits[token] for token in tokens}


def last(history, count):
    return history if count < 0 else history[max(0, len(history) - count) :]


def penalties(logits, s, history, _):
    window, result = last(history, s.repeat_last_n), dict(logits)
    for token in set(window) & set(logits):
        scaled = logits[token] / s.repeat_penalty if logits[token] > 0 else logits[token] * s.repeat_penalty
        result[token] = scaled - window.count(token) * s.frequency_penalty - s.presence_penalty
    return result


def dry(logits, s, history, pieces):
    text, breakers = "".join(pieces[token] for token in history), s.dry_sequence_breakers
    broken_at = max((text.rfind(part) + len(part) for part in breakers if part in text), default=0)
    since = sum(len("".join(pieces[token] for token in history[:i])) >= broken_at for i in range(len(history)))
    window, longest = last(history, s.dry_penalty_last_n), {}
    for place in range(1, len(window)):
        length = 0
        while length < min(place, since) and window[place - 1 - length] == window[-1 - length]:
            length += 1
        longest[window[place]] = max(length, longest.get(window[place], 0))
    result = dict(logits)
    for token, length in longest.items():
        if token in logits and length >= s.dry_allowed_length and not any(part in pieces[token] for part in breakers):
            result[token] -= s.dry_multiplier * s.dry_base ** (length - s.dry_allowed_length)
    return result


def top_n_sigma(logits, s, *_):
    floor = max(logits.values()) - s.top_n_sigma * statistics.pstdev(logits.values())
    return only(logits, [token for token in logits if s.top_n_sigma <= 0 or logits[token] >= floor])


def top_k(logits, s, *_):
    return only(logits, falling(logits)[: s.top_k if s.top_k > 0 else None])


def until(logits, order, enough, min_keep):
    p, mass = softmax(logits), 0
    for count, token in enumerate(order, 1):
        mass += p[token]
        if enough(mass) and count >= min_keep:
            return only(logits, order[:count])
    return logits


def typ_p(logits, s, *_):
    p, mean = softmax(logits), entropy(logits)
    order = sorted(logits, key=lambda token: (abs(-math.log(p[token]) - mean), token))
    return until(logits, order, lambda mass: mass > s.typical_p and s.typical_p < 1, s.min_keep)


def top_p(logits, s, *_):
    return until(logits, falling(logits), lambda mass: mass >= s.top_p and s.top_p < 1, s.min_keep)


def min_p(logits, s, *_):
    peak = max(logits.values())
    count = sum(math.exp(logit - peak) >= s.min_p for logit in logits.values())
    return only(logits, falling(logits)[: max(count, s.min_keep)])


def xtc(logits, s, *_):
    dropped = max(0, sum(p >= s.xtc_threshold for p in softmax(logits).values()) - 1)
    strikes = s.xtc_probability == 1 and s.xtc_threshold <= 0.5 and len(logits) - dropped >= s.min_keep
    return only(logits, falling(logits)[dropped:]) if strikes else logits


def temperature(logits, s, *_):
    value = s.temperature
    if s.dynatemp_range > 0 and len(logits) > 1:
        low, evenness = max(0, value - s.dynatemp_range), entropy(logits) / math.log(len(logits))
        value = low + (value + s.dynatemp_range - low) * evenness**s.dynatemp_exponent
    return {token: logit / value for token, logit in logits.items()} if value > 0 else only(logits, falling(logits)[:1])


def chain(logits, s, history, pieces):
    """The probabilities of the survivors."""
    for name in s.samplers:
        logits = globals()[name](logits, s, history, pieces)
    return softmax(logits)


def mirostat(logits, s, limit):
    logits = temperature(logits, s)
    p, order = softmax(logits), falling(logits)
    if s.mirostat == 2:
        count = sum(-math.log2(p[token]) <= limit for token in order)
    else:
        points = [(math.log((i + 2) / (i + 1)), math.log(p[order[i]] / p[order[i + 1]])) for i in range(99)]
        slope = sum(x * y for x, y in points) / sum(x * x for x, _ in points)
        count = int(((slope - 1) * 2**limit / (1 - len(order) ** (1 - slope))) ** (1 / slope))
    return softmax(only(logits, order[: max(1, count)]))
