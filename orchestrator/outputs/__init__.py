"""Turns a request's tokens into responses: detokenising, stop strings, reasoning and tool calls.

Read output_processor.py first, which the dispatcher calls for each token. sequence_output.py does
the work for one sequence, with detokenizer.py and parsers/.
"""
