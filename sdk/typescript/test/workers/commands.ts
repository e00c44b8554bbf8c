// For tests/suites/ai_sdk.rs: a loop that parses commands from text, ends on one, and forgets when it must.

import { ContextOverflow, type Message, serve } from "turnhost/worker";

const messages: Message[] = [];

serve(async (host, input) => {
  messages.push(...input);
  for (;;) {
    try {
      const reply = await host.generate({
        system: "Reply with <run>COMMAND</run>.",
        hostTools: [],
        messages,
      });
      const command = /<run>(.*)<\/run>/s.exec(reply.text)?.[1];
      const text = command ? (await host.call("shell", { command })).text : "Give a command.";
      messages.push(reply, { role: "user", text });
      if (text.trim() === "DONE") return "It is done.";
    } catch (error) {
      if (!(error instanceof ContextOverflow)) throw error;
      messages.splice(1);
    }
    messages.push(...(await host.receive()));
  }
});
