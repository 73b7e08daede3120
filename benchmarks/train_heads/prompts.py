"""The prompts, all model-written. No held-out subject is among the training subjects."""

import random

TEMPLATES = (
    "Explain {} to a beginner.",
    "Give me five tips about {}.",
    "Write a short story about {}.",
    "What are the pros and cons of {}?",
    "Write an email to a friend about {}.",
    "Tell me about the history of {}.",
    "Why do people care about {}?",
    "What are common mistakes in {}?",
    "How do I get started with {}?",
    "Write a paragraph about {}.",
    "Plan a lesson on {}.",
    "What will change in {} over the next ten years?",
    "Write a Python function that helps with {}.",
    "List three facts about {}.",
    "I find {} difficult. What should I do?",
    "Write a product announcement related to {}.",
)

TRAINING_SUBJECTS = """
    baking bread, growing tomatoes, long-distance running, learning Spanish, saving money, public speaking,
    solar power, electric cars, playing the guitar, chess, photography, remote work, recycling, first aid,
    machine learning, web design, databases, sorting algorithms, computer security, video games, algebra,
    statistics, organic chemistry, genetics, climate science, ancient Rome, modern art, writing poetry,
    film making, yoga, sleeping well, healthy eating, training a dog, raising children, buying a house,
    job interviews, running a restaurant, online marketing, paying taxes, local elections, city planning,
    train travel, camping, swimming, football, making coffee, sewing, woodworking, time management,
    social media, reading novels, philosophy, wedding planning, customer service, air pollution, farming
"""

HELD_OUT_SUBJECTS = """
    beekeeping, sailing, stage magic, pottery, astronomy, coin collecting, bird watching, ice skating,
    origami, archaeology, building bridges, plumbing, map making, weather balloons, clock repair, perfume
"""

TEMPLATES_PER_SUBJECT = 6
TRAINING_PROMPTS = 240
HELD_OUT_TOKENS = 68  # of each reply


def training() -> list[str]:
    rng = random.Random(0)
    prompts = [
        template.format(subject.strip())
        for subject in TRAINING_SUBJECTS.split(",")
        for template in rng.sample(TEMPLATES, TEMPLATES_PER_SUBJECT)
    ]
    rng.shuffle(prompts)
    return prompts[:TRAINING_PROMPTS]


def held_out() -> list[str]:
    subjects = HELD_OUT_SUBJECTS.split(",")
    return [template.format(subject.strip()) for template, subject in zip(TEMPLATES, subjects, strict=True)]
