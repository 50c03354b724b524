import js from "@eslint/js";

export default [
  js.configs.recommended,
  {
    rules: {
      // tsc knows the browser's globals, and reports every other name.
      "no-undef": "off",
      // tsc also sees the names that only JSDoc uses.
      "no-unused-vars": "off",
      eqeqeq: "error",
      "no-shadow": "error",
      "no-var": "error",
      "prefer-const": "error",
      "max-len": ["error", 120],
      "no-eval": "error",
      "no-restricted-properties": [
        "error",
        ...["innerHTML", "outerHTML", "insertAdjacentHTML"].map((property) => ({
          property,
          message: "Text must stay text. Only markdown.js parses HTML, which the server has sanitized.",
        })),
      ],
    },
  },
];
