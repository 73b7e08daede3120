"""Model-written prompts whose replies make the phrase table. No subject is among the replay's prompts."""

import random

from localspec.bench.workloads import Prompt

SUBJECTS = """
    baking pies, growing beans, marathons, learning Italian, saving money, public speaking, solar power,
    electric cars, jazz, chess, photography, remote work, recycling, first aid, machine learning, databases,
    video games, probability, chemistry, genetics, the climate, ancient Egypt, modern art, poetry, cinema,
    sleep, nutrition, dogs, parenting, house prices, job interviews, restaurants, advertising, taxes,
    elections, city planning, railways, camping, tennis, coffee, the Olympics, social media, novels, ethics,
    weddings, hospitals, air pollution, farming, volcanoes, the Moon, the French Revolution, Japan, Brazil,
    Canada, India, the Supreme Court, the Second World War, pop music, whales, banks, schools, crime, the sea
"""
FORMS = (
    "Explain {} to a beginner.",
    "Give me some tips about {}.",
    "Write a short story about {}.",
    "What are the pros and cons of {}?",
    "Write an email to a colleague about {}.",
    "Tell me about the history of {}.",
    "Write a news report about {}.",
    "Summarize a recent article about {}.",
    "Who is the best-known person in connection with {}?",
    "When and where did people first study {}?",
    "What is the most important fact about {}?",
    "Speak as an expert on {}, and introduce yourself.",
    "I am worried about {}. What should I do?",
    "Write a blog post about {}.",
    "Report what an official said yesterday about {}.",
    "Compare two views of {}.",
)
SUMS = (
    "A shop has {} boxes of {} pens and sells {} pens. How many are left? Work step by step.",
    "Ann buys {} books at ${} each and gets {}% off. What does she pay?",
    "A car goes {} miles an hour for {} hours, and then {} more miles. How far does it go in all?",
    "Solve {}x + {} = {}, and explain each step.",
)


def phrase_prompts(count: int) -> list[Prompt]:
    chance = random.Random(0)
    texts = [form.format(subject.strip()) for subject in SUBJECTS.split(",") for form in FORMS]
    texts += [form.format(*chance.sample(range(2, 60), 3)) for form in SUMS * 16]
    return [Prompt("phrases", (text,)) for text in chance.sample(texts, count)]
