import random


def look(at: str) -> str:
    """Looks.

    Args:
        at: What.
    """
    return {"cat": "red", "dog": "blue"}[at]


def by_length(completions, **_):
    return [len(messages) + len(messages[-1]["content"]) / 10 for messages in completions]


class Farm:
    def reset(self, seed, Animal=None, **row):
        self.colour, self.looks = random.Random(seed).choice(["red", "blue"]), 0
        return Animal

    def look(self, at: str) -> str:
        """Looks.

        Args:
            at: What.
        """
        self.looks += 1
        return self.colour

    def get_reward(self):
        return self.looks * len(self.colour)
