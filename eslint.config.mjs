import { createRequire } from "node:module";

// `tests/rigs/install` puts ESLint there.
const js = createRequire(new URL("target/rigs/eslint/", import.meta.url))("@eslint/js");

export default [
  { ignores: ["**/target", "**/.venv", "dist"] },
  js.configs.recommended,
  {
    languageOptions: { globals: { console: "readonly", process: "readonly", URL: "readonly" } },
    rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" },
  },
];
