"""Continuous batching as the server runs it: with a prompt store and a budget."""

import random
from contextlib import contextmanager

import pytest

from hf_quant_cache import PromptStore

from ..families import VOCABULARY, tiny_model
from .serve import DYNAMIC, STATIC, assert_right, batching, greedy, needs_batching, random_prompts

pytestmark = needs_batching


class Client:
    def __init__(self, manager, store):
        self.manager, self._store, self._reuses = manager, store, {}

    def send(self, prompt, tokens=6, user=b"one", choices=1):
        from hf_quant_cache.serving.sampling import Sampling
        from hf_quant_cache.serving.scheduler import Reuse

        name, view = str(len(self._reuses)), self._store._apart(user)
        self._reuses[name] = Reuse(view._salt, view)
        self.manager.submit(name, prompt, choices, Sampling.of(greedy(tokens), {}, len(prompt)), self._reuses[name])
        return name

    def results(self, count):
        ended = {}
        while len(ended) < count:
            if (result := self.manager.get_result(timeout=120)).is_finished() or result.error:
                result.reused = self._reuses[result.request_id.partition("_")[0]].reused
                ended[result.request_id] = result
        return ended

    def ask(self, prompt, **options):
        name = self.send(prompt, **options)
        return self.results(1)[name]

    def pages_held(self):
        with self.manager.pause():
            return sum(len(each.block_table) for each in self.manager.batch_processor.cache.cache_allocators.values())


@contextmanager
def serving(model, store, config=DYNAMIC, budget=None, **settings):
    from hf_quant_cache.serving.server_manager import ServerManager

    settings = {"page_size": 128, "num_blocks": None if budget else 64} | settings
    with ServerManager(model, config, batching(**settings), None, store, budget) as manager:
        yield Client(manager, store)


@pytest.mark.parametrize(("family", "config"), [("Llama", DYNAMIC), ("Llama", STATIC), ("Gemma 3", DYNAMIC)])
def test_a_later_turn_reads_only_what_is_new_also_after_a_restart(family, config, tmp_path):
    model, (history, *questions), results = tiny_model(family), random_prompts(300, 30, 30, 30), {}
    for turns in (questions[:2], questions[2:]):
        with serving(model, PromptStore(folder=tmp_path), config) as client:
            for question in turns:
                results[len(results)] = last = client.ask(history + question)
                history = last.prompt_ids + last.generated_tokens
            results[len(results)] = client.ask(questions[0])  # So short that its exact first tokens matter.
            assert client.ask(history, user=f"new {len(results)}".encode()).reused == 0
    assert [result.reused for result in results.values()] == [0, 335, 0, 371, 10]
    assert_right(model, config, results)


def test_running_requests_share_blocks_only_with_their_own_user():
    model, [prompt] = tiny_model(), random_prompts(300)
    with serving(model, PromptStore(max_memory=0)) as client:
        endless = client.send(prompt, 10**6)
        client.manager.get_result(timeout=120)
        results = {user: client.ask(prompt, user=user) for user in (b"another", b"one")}
        client.manager.cancel_request(endless)
    assert [result.reused for result in results.values()] == [0, 256]
    assert_right(model, DYNAMIC, results)


@pytest.mark.parametrize("family", ["Llama", "Gemma 3", "Mistral"])
def test_branching_chats_under_a_budget_are_right_and_never_pass_it(family, ahead):
    model, store, budget, chance = tiny_model(family), PromptStore(), 300_000, random.Random(0)
    texts, results, totals = random_prompts(150), {}, []
    with serving(model, store, budget=budget, use_async_batching=ahead, page_size=64, max_batch_tokens=128) as client:

        def note_memory(*_):
            totals.append(client.manager.stats().allocated_bytes + store.stats().memory_bytes)

        hook = model.register_forward_hook(note_memory)
        for _ in range(5):
            for text in chance.choices(texts, k=4):
                kept = chance.choice([len(text), len(text), chance.randrange(len(text))])
                new = chance.choices(range(3, VOCABULARY), k=chance.choice([1, 25, 70]))
                client.send(text[:kept] + new, tokens=chance.choice([1, 4, 30]))
            results |= (latest := client.results(4))
            texts += [each.prompt_ids + each.generated_tokens for each in latest.values()]
        assert client.pages_held() == 0
    hook.remove()
    assert 0.85 * budget < max(totals) <= budget
    assert sum(result.reused > 100 for result in results.values()) >= 5
    assert_right(model, DYNAMIC, results)


def test_requests_wait_for_a_budget_of_which_one_alone_may_use_nearly_all():
    model, budget = tiny_model(), 400_000
    with serving(model, store := PromptStore(), budget=budget, page_size=64) as client:
        longest = client.manager.batch_processor.cache.longest_request
        totals, prompts = [], random_prompts(*[longest - 10] * 2, *[longest // 3 - 10] * 3)
        hook = model.register_forward_hook(lambda *_: totals.append(client.manager.stats().allocated_bytes))
        with client.manager.pause():
            for prompt in prompts:
                client.send(prompt, 10 + 40 * (len(prompt) < longest // 2), choices=2)
        results = client.results(10)
        assert client.pages_held() == 0 and store.stats().memory_bytes <= budget
    hook.remove()
    assert 0.9 * budget < max(totals) <= budget
    assert_right(model, DYNAMIC, results)


def test_a_budget_below_one_block_is_refused():
    with pytest.raises(ValueError, match="one block of pages takes"), serving(tiny_model(), PromptStore(), budget=9999):
        pass


def test_only_a_long_prompt_is_read_in_steps(monkeypatch):
    monkeypatch.setattr("hf_quant_cache.integration.long_prompts.EXACT_TOKENS", 200)
    monkeypatch.setattr("hf_quant_cache.integration.long_prompts.STEP_TOKENS", 80)
    model, steps = tiny_model(), []
    with serving(model, PromptStore(), max_batch_tokens=None) as client:
        model.get_input_embeddings().register_forward_hook(lambda _, ids, __: steps.append(ids[0].shape[1]))
        for prompt in random_prompts(200, 201):
            client.ask(prompt, tokens=1)
    assert steps == [200, 80, 80, 41]
