"use strict";
const getElement = (id) => document.getElementById(id);

async function unpackJson(id) {
  const text = atob(getElement(id).firstChild.data);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

function createElement(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children); // Strings become text, never markup.
  return node;
}
