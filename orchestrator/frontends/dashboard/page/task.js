// What the served model is for.

// An embedding model or a reranker: it reads a text, and generates nothing.
export const isEncoder = (task) => task === "embed" || task === "score";
