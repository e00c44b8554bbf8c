// For tests/suites/ai_sdk.rs: a loop whose request is longer than a frame, though it has fewer characters.

import { serve } from "turnhost/worker";

serve((host) =>
  host.generate({ messages: [{ role: "user", text: "€".repeat(6 << 20) }] }).then(({ text }) => text, String),
);
