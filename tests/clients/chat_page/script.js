// Lets a test write the next reply itself, piece by piece, which Playwright's routes cannot do.
{
  const realFetch = fetch;
  const script = { isNext: false, stream: null, requests: [] };
  window.script = script;
  script.send = (data) => script.stream.enqueue(new TextEncoder().encode(`data: ${data}\n\n`));
  window.fetch = async (path, options) => {
    if (path !== "v1/chat/completions") return realFetch(path, options);
    script.requests.push(JSON.parse(options.body));
    if (!script.isNext) return realFetch(path, options);
    script.isNext = false;
    const start = (stream) => {
      script.stream = stream;
      options.signal.addEventListener("abort", () => stream.error(options.signal.reason));
    };
    return new Response(new ReadableStream({ start }));
  };
}
