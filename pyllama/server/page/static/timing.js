// Waiting.

const LOOK_MS = 200;

export const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));

export async function waitUntil(condition) {
  while (!condition()) await sleep(LOOK_MS);
}

/** A function that has `draw` run once before the next frame. Changes can come faster than the screen is drawn. */
export function soon(draw) {
  let frame = 0;
  return () => {
    frame ||= requestAnimationFrame(() => {
      frame = 0;
      draw();
    });
  };
}
