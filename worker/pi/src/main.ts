// The bundle's entry. It is the same under QuickJS and Bun.

import "./shims.ts";
import { serve } from "./agent.ts";

serve(turnhost);
