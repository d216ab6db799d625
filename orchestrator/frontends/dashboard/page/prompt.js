// The box that sends a prompt through the server's OpenAI routes, and shows the completion, embedding or scores.

import { Refusal, post, streamChunks } from "./api.js";
import { byId, element, setText } from "./dom.js";
import { counted, duration } from "./format.js";

const SHOWN_DIMENSIONS = 8;

// For each task that the box can try: its title, an example, what it waits for, and the function that asks.
const FORMS = {
  generate: { title: "Try a prompt", example: "Why is the sky blue?", awaited: "first token", ask: answerInAnyMode },
  embed: { title: "Try a text", example: "A relay race", awaited: "embedding", ask: embed },
  score: { title: "Try a query", example: "A query, and then a document on each line", awaited: "scores", ask: rerank },
};

let form = FORMS.generate;
let running = null;

export function setUpPrompt() {
  byId("prompt-form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (!running) send();
  });
  byId("prompt").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("prompt-form").requestSubmit();
  });
  byId("stop").addEventListener("click", () => running?.abort());
}

export function showPrompt({ task, model, adapters }) {
  byId("prompt-form").hidden = !(task in FORMS);
  form = FORMS[task] ?? form;
  setText(byId("prompt-title"), form.title);
  byId("prompt").placeholder = form.example;
  showTargets(model, adapters);
}

function showTargets(model, adapters) {
  const [select, names] = [byId("target"), [model, ...adapters]];
  if (names.length === select.length && names.every((name, index) => name === select[index].value)) return;
  const chosen = select.value;
  select.replaceChildren(...names.map((name) => Object.assign(element("option", "", name), { value: name })));
  if (names.includes(chosen)) select.value = chosen;
}

async function send() {
  running = new AbortController();
  [byId("send").disabled, byId("stop").disabled] = [true, false];
  setText(byId("answer"), "");
  setText(byId("answer-error"), "");
  setText(byId("answer-note"), `Waiting for the ${form.awaited}`);
  try {
    setText(byId("answer-note"), await form.ask(running.signal));
  } catch (error) {
    setText(byId("answer-note"), running.signal.aborted ? "Stopped" : "");
    const message = error instanceof Refusal ? error.message : `The connection failed: ${error.message}`;
    if (!running.signal.aborted) setText(byId("answer-error"), message);
  } finally {
    running = null;
    [byId("send").disabled, byId("stop").disabled] = [false, true];
  }
}

async function embed(signal) {
  const reply = await (await post("v1/embeddings", { input: byId("prompt").value }, signal)).json();
  const [{ embedding }] = reply.data;
  const shown = embedding.slice(0, SHOWN_DIMENSIONS).map((value) => value.toFixed(4));
  append(`[${shown.join(", ")}${embedding.length > shown.length ? ", …" : ""}]`);
  return `${counted(embedding.length, "dimension")} from ${counted(reply.usage.prompt_tokens, "token")}`;
}

async function rerank(signal) {
  const [query = "", ...documents] = byId("prompt").value.split("\n").filter((line) => line.trim());
  if (!documents.length) throw new Refusal("Give a query on the first line, and a document on each line after it.");
  const { results } = await (await post("v1/rerank", { query, documents }, signal)).json();
  append(results.map(({ index, relevance_score }) => `${relevance_score.toFixed(4)}  ${documents[index]}`).join("\n"));
  return `${counted(results.length, "document")}, the best first`;
}

async function answerInAnyMode(signal) {
  try {
    return await answer(signal);
  } catch (error) {
    if (byId("mode").value !== "chat" || !error.message.includes("has no chat template")) throw error;
    byId("mode").value = "completion";
    return `No chat template, so a completion · ${await answer(signal)}`;
  }
}

// Returns a line about the finished completion.
async function answer(signal) {
  const content = byId("prompt").value;
  const [path, input] =
    byId("mode").value === "chat"
      ? ["v1/chat/completions", { messages: [{ role: "user", content }] }]
      : ["v1/completions", { prompt: content }];
  const options = { model: byId("target").value, max_tokens: byId("max-tokens").valueAsNumber };
  const body = { ...input, ...options, stream: true, return_timings: true };
  let last = null;
  for await (last of streamChunks(path, body, signal)) {
    const [choice] = last.choices;
    if (!choice) continue;
    setText(byId("answer-note"), "Answering");
    const thought = choice.delta?.reasoning_content;
    if (thought) append(element("span", "note", thought));
    append(choice.text ?? choice.delta.content ?? "");
  }
  const [{ first_token_ms, last_token_ms }] = last.timings;
  const tokens = counted(last.usage.completion_tokens, "token");
  return `${tokens} in ${duration(last_token_ms)}, the first after ${duration(first_token_ms)}`;
}

function append(piece) {
  const box = byId("answer");
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
  box.append(piece);
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}
