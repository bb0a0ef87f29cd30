"""Writes the demo's rows from templates: a cafe order in words, and the same order as a till ticket."""

import json
import random
from pathlib import Path

import openpyxl

COUNTS = {"one": 1, "two": 2, "three": 3, "four": 4}
SIZES = {"small": "S", "medium": "M", "large": "L"}
DRINKS = ["latte", "mocha", "tea", "espresso", "cocoa", "lemonade"]
PLACES = {"to go": "OUT", "to take away": "OUT", "for here": "IN", "to drink in": "IN"}
OPENINGS = ["Could I have", "I'd like", "We'll take", "Please bring", "Hello, can we get"]

orders = [
    {
        "prompt": f"{opening} {count} {size} {drink}{'s' * (COUNTS[count] > 1)} {place}.\nTicket:",
        "completion": f" {drink.upper()} | {SIZES[size]} | x{COUNTS[count]} | {PLACES[place]}",
    }
    for opening in OPENINGS
    for count in COUNTS
    for size in SIZES
    for drink in DRINKS
    for place in PLACES
]
random.Random(0).shuffle(orders)
for name, rows in {"train": orders[:240], "test": orders[240:280]}.items():
    Path(__file__).with_name(f"orders_{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

workbook = openpyxl.Workbook()
workbook.active.append(["Order", "Ticket"])
for row in orders[:280]:
    workbook.active.append([row["prompt"].removesuffix("\nTicket:"), row["completion"].strip()])
workbook.save(Path(__file__).with_name("orders.xlsx"))
