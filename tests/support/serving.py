"""A pipeline behind the real input processor: a whole cluster, less Ray and the front ends."""

from dataclasses import replace

from baton.config import LoraConfig
from orchestrator.hub.model_source import ModelSource
from orchestrator.model.check import read_servable_model
from orchestrator.service.builder import build_input_processor
from tests.support import post_processors
from tests.support.pipeline import Pipeline, layout


class Serving(Pipeline):
    """A `Pipeline` that serves the model in `folder`, and takes a client's `Request`s."""

    def __init__(self, folder, **workers):
        settings = {"lora_config": LoraConfig(max_loras=2)} | post_processors.SETTINGS | workers
        config = replace(layout(**settings), model=str(folder), load_format="auto")
        model = read_servable_model(ModelSource(config))
        config = model.config
        vocabulary = model.grammar_compiler and model.grammar_compiler.vocabulary
        super().__init__(
            config, model.spec, folder=model.folder, vocabulary=vocabulary, drafts=model.drafts
        )
        self.input_processor = build_input_processor(
            config, model, list(self.dispatcher.workers.values())
        )

    def __exit__(self, *exception):
        if self.input_processor.grammar_checker:
            self.input_processor.grammar_checker.close()
        super().__exit__(*exception)

    def start(self, request):
        tokenized = self.input_processor.process_request(request)
        if request.context_phase_params is None:
            self.input_processor.check_grammar(tokenized)
        [ticket] = self.dispatcher.submit([tokenized])
        self.all_responses.pop(ticket.global_id, None)
        return ticket.global_id

    def finish(self, global_id):
        responses = self.all_responses[global_id]
        self.run_until(lambda: responses and responses[-1].is_final)
        return responses

    def serve(self, requests):
        """Runs the requests together, and returns the responses of each."""
        responses = [self.finish(global_id) for global_id in list(map(self.start, requests))]
        self.wait_until_clean()
        return responses

    def results(self, request):
        return [response.result for response in self.serve([request])[0]]
