"""Model-written templates for the prompts of trim_figures.py.

Every third name, place, thing and task is kept for measuring, so no measured prompt shares one with the
prompts whose replies are counted. The templates themselves are shared.
"""

import random

NAMES = (
    "Amara Okafor|Tomas Lindqvist|Priya Raman|Diego Salcedo|Hana Kobayashi|Owen Pritchard|Leila Haddad|"
    "Marek Novotny|Ingrid Solberg|Kwame Boateng|Chiara Bellini|Yusuf Demir|Mei Zhang|Callum Fraser|"
    "Sofia Petrakis|Anders Holm|Nadia Karimi|Rafael Moura|Elin Vaher|Joseph Mwangi|Lucie Garnier"
)
PLACES = (
    "Porto|Nairobi|Osaka|Leeds|Valparaiso|Krakow|Adelaide|Tucson|Bergen|Pune|Halifax|Graz|Durban|Cebu|Lyon"
)
FIRMS = (
    "Northfield Labs|Brightwater Foods|Corvid Systems|Alder Freight|Meridian Textiles|Halcyon Energy|"
    "Pinecrest Bank|Tessera Health|Ironbark Tools|Bluegate Media|Quarry Lane Press|Vantor Motors"
)
THINGS = "laptops|office chairs|solar panels|printers|steel pipes|routers|helmets|water pumps|monitors"
MONTHS = "January|February|March|April|May|June|July|August|September|October|November|December"
SENTENCES = (
    "{name} of {firm} signed a contract worth ${number},000 in {place} on {date}.",
    "On {date}, {firm} shipped {number} {thing} to its warehouse in {place}.",
    "{name} was appointed finance director at {firm} and moves to {place} on {date}.",
    "An invoice for {number} {thing} was approved by {name} on {date}.",
    "{firm} opened an office in {place}, where {name} will lead {number} employees.",
    "{name} reported that {number} {thing} arrived damaged in {place}.",
)
EXTRACTIONS = (
    "Extract all people, organizations, locations and dates from the text as JSON.",
    'List the named entities in the text as a JSON array of objects with "text" and "type".',
    "Extract each event in the text as JSON, with the keys who, what, where and when.",
    "Identify every entity in the text and give its type, one on each line.",
)
TASKS = (
    "checks whether a string is a palindrome|finds the second largest number in a list|"
    "flattens a nested list|computes the greatest common divisor of two integers|"
    "reads a CSV file and sums one column|does a binary search in a sorted list|"
    "removes duplicates from a list and keeps the order|converts Roman numerals to integers|"
    "groups words that are anagrams|transposes a matrix|checks that brackets are balanced|"
    "returns the prime numbers below a limit|merges two sorted lists|parses a date and returns its weekday|"
    "finds the longest common prefix of some strings|retries a call with a growing delay|"
    "does a breadth-first search of a graph|compresses a string by run-length encoding|"
    "validates an email address|computes a moving average|lists the largest files in a directory|"
    "reverses a linked list|merges two nested dictionaries|splits a list into chunks of a given size|"
    "computes the edit distance of two strings|sorts a list by insertion|"
    "formats a number of seconds as hours and minutes|finds the depth of a binary tree|"
    "loads a JSON file and fills in default values|converts snake case to camel case|"
    "computes the median of a list|generates all permutations of a string|"
    "rotates a list by some positions|counts the lines in a text file|"
    "encrypts text with a Caesar cipher|finds two numbers in a list that add up to a target"
)
CODING = (
    "Write a Python function that {}.",
    "Write a Python function with type hints and a docstring that {}. Give only the code.",
    "Implement a Python function that {}, and add two unit tests.",
)
TOPICS = (
    "keeping bees in a small garden|planning a first trip to Iceland|learning the cello as an adult|"
    "sleeping better in hot weather|training for a half marathon|cooking for a vegetarian guest|"
    "helping a shy child make friends|photographing the night sky|asking for a pay rise|"
    "restoring an old wooden table|adopting an elderly cat|writing a wedding speech|"
    "understanding the fall of Rome|starting to paint with watercolours|saving for a house|"
    "reading poetry for pleasure"
)
CHATTING = ("What should I know about {}?", "Give me some friendly advice on {}.", "Tell me about {}.")


def prompts(workload: str, count: int, *, measured: bool) -> list[str]:
    """`workload` is extraction, code or chat. Chat is never counted."""
    chance = random.Random(f"{workload} {measured}")

    def share(items: str) -> list[str]:
        return [item for index, item in enumerate(items.split("|")) if (index % 3 == 2) == measured]

    def sentence(template: str) -> str:
        pools = {"name": NAMES, "place": PLACES, "firm": FIRMS, "thing": THINGS}
        date = f"{chance.randint(1, 28)} {chance.choice(MONTHS.split('|'))} {chance.randint(2015, 2025)}"
        words = {key: chance.choice(share(pool)) for key, pool in pools.items()}
        return template.format(**words, date=date, number=chance.randint(12, 950))

    if workload == "extraction":
        texts = (" ".join(map(sentence, chance.sample(SENTENCES, 3))) for _ in range(count))
        return [f"{EXTRACTIONS[i % len(EXTRACTIONS)]}\n\n{text}" for i, text in enumerate(texts)]
    subjects, forms = (share(TASKS), CODING) if workload == "code" else (TOPICS.split("|"), CHATTING)
    return [
        forms[(i + i // len(subjects)) % len(forms)].format(subjects[i % len(subjects)]) for i in range(count)
    ]
