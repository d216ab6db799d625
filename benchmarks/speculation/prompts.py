"""Prompts whose outputs repeat much of the prompt, which is where prompt lookup helps."""

_NOTICE = (
    "The town library will be closed from Monday to Thursday while the roof is repaired. Books "
    "that are due in that week can be returned to the box beside the main door, and nobody will be "
    "charged a fee. The reading group meets at the school instead, at the usual time. Children who "
    "have signed up for the story hour will get a letter with a new date. We thank you for your "
    "patience and look forward to seeing you again on Friday morning."
)
_REPORT = (
    "Our team went to the river on saturday to count birds. We seen twelve herons, four "
    "kingfishers and a large flock of geese. The water was higher then last year, so two of the "
    "paths was closed. After lunch we walked to the old mill, where a farmer showed us a nest of "
    "owls. Everyone agreed that the trip should be repeated in the spring, when more birds are "
    "nesting and the days is longer."
)
_FUNCTION = """def summarize(orders):
    total = 0
    largest = None
    for order in orders:
        if order["status"] == "cancelled":
            continue
        total += order["price"] * order["quantity"]
        if largest is None or order["price"] > largest["price"]:
            largest = order
    return {"total": total, "largest": largest, "count": len(orders)}"""
_SETTINGS = """{
  "name": "harbour-web",
  "version": "2.4.1",
  "port": 8080,
  "database": {"host": "db.internal", "user": "harbour", "pool_size": 20},
  "features": ["search", "comments", "uploads", "notifications"],
  "log_level": "info"
}"""
_MINUTES = (
    "The meeting began at nine. The budget for the new bridge was approved by seven votes to two. "
    "The mayor spoke about the weather. The swimming pool will stay open until the end of "
    "September. A resident asked about parking. The contract for street lighting was given to the "
    "lowest bidder. The next meeting will be held on the first Tuesday of November in the town "
    "hall."
)
_STOCK = """- oak table, 140 cm, 3 in stock, aisle 4
- pine bookshelf, five shelves, 12 in stock, aisle 2
- steel desk lamp, black, 25 in stock, aisle 7
- wool carpet, 200 by 300 cm, 2 in stock, aisle 9
- leather armchair, dark brown, 6 in stock, aisle 1
- glass coffee table, round, 8 in stock, aisle 4"""

COPYING_PROMPTS = {
    "editing": [
        f"Repeat this notice, but replace Friday with Saturday.\n\n{_NOTICE}",
        f"Correct the grammar of this text, and change nothing else.\n\n{_REPORT}",
        f"Rename the function to report, and give the whole code.\n\n```python\n{_FUNCTION}\n```",
        f"Change the port to 9090, and give the whole file.\n\n```json\n{_SETTINGS}\n```",
    ],
    "extraction": [
        f"{_MINUTES}\n\nList the decisions of this meeting, quoting each sentence exactly.",
        f"{_STOCK}\n\nCopy the lines of this list that are about furniture.",
        f"{_NOTICE}\n\nExtract every sentence of this notice as a numbered list.",
        f"{_REPORT}\n\nQuote the sentences of this text that mention birds.",
    ],
}
