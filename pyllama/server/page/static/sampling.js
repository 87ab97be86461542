// The settings that are numbers, and how to read them as people type them.

const FROM_ZERO = { wanted: "a number from 0 up", fits: (value) => value >= 0 };
const SHARE = { wanted: "a number from 0 to 1", fits: (value) => value >= 0 && value <= 1 };
const whole = (least) => ({
  wanted: `a whole number from ${least} up, in at most 15 digits`,
  fits: (value) => value >= least,
  form: /^\d{1,15}$/, // 1,000 and 1.000 mean different things in different countries
  inputMode: "numeric",
});

export const SAMPLING = {
  temperature: { label: "Temperature", ...FROM_ZERO },
  top_k: { label: "Top-k", ...whole(0) },
  top_p: { label: "Top-p", ...SHARE },
  min_p: { label: "Min-p", ...SHARE },
  repeat_penalty: { label: "Repeat penalty", wanted: "a number above 0", fits: (value) => value > 0 },
  presence_penalty: { label: "Presence penalty", wanted: "a number", fits: () => true, inputMode: "text" },
  dry_multiplier: { label: "DRY multiplier", ...FROM_ZERO },
  max_tokens: { label: "Max tokens", ...whole(1) },
  seed: { label: "Seed", ...whole(0) },
};

const DECIMAL = /^[-+]?(\d{1,15}(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?$/i;

/** The `value` to store, which is empty for the server's default, or else a `problem`. */
export function readNumber(name, typed) {
  const { label, wanted, fits, form = DECIMAL } = SAMPLING[name];
  const value = typed.normalize("NFKC").trim().replace(",", ".").replace("−", "-");
  if (!value || (form.test(value) && fits(Number(value)))) return { value };
  return { problem: `${label} must be ${wanted}, not “${typed.trim().slice(0, 30)}”.` };
}
